apiVersion: v2
name: whimbrel
description: A Whimbrel scheduler with its state volume, and workers that can follow the backlog
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.22.0-0"
