# Written from the field list in the Gateway API Inference Extension's v1 reference. It is not that project's CRD.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: inferencepools.inference.networking.k8s.io
  annotations: {api-approved.kubernetes.io: "unapproved, a test's own schema"}
spec:
  group: inference.networking.k8s.io
  scope: Namespaced
  names: {kind: InferencePool, plural: inferencepools}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [selector, targetPorts, endpointPickerRef]
              properties:
                selector:
                  type: object
                  required: [matchLabels]
                  properties:
                    matchLabels: {type: object, minProperties: 1, additionalProperties: {type: string}}
                targetPorts:
                  type: array
                  minItems: 1
                  maxItems: 8
                  items: &port
                    type: object
                    required: [number]
                    properties:
                      number: {type: integer, minimum: 1, maximum: 65535}
                appProtocol: {type: string, enum: [http, kubernetes.io/h2c], default: http}
                endpointPickerRef:
                  type: object
                  required: [name]
                  x-kubernetes-validations:
                    - {rule: "self.kind != 'Service' || has(self.port)", message: a Service needs a port}
                  properties:
                    group: {type: string, default: ""}
                    kind: {type: string, default: Service}
                    name: {type: string, minLength: 1, maxLength: 253}
                    port: *port
                    failureMode: {type: string, enum: [FailOpen, FailClose], default: FailClose}
