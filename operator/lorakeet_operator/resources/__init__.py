"""The two resources as typed models. `crds/` and their reference page are generated from them."""
