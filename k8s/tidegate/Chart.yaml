apiVersion: v2
name: tidegate
description: Pools of Triton servers behind a gateway that shares their GPUs among tenants
type: application
version: 0.1.0
appVersion: 0.1.0
