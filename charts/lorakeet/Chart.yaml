apiVersion: v2
name: lorakeet
description: Serves many LoRA adapters of one base model from a few pods
type: application
version: 0.1.0
appVersion: "0.1.0"
# Server pods use the `sleep` preStop action, which is on by default from 1.30.
kubeVersion: ">=1.30.0-0"
keywords: [lora, llm, inference, operator]
