apiVersion: v2
name: kneegate
description: An admission-control gateway that holds LLM engine replicas at their knee
version: 0.1.0
appVersion: 0.1.0
