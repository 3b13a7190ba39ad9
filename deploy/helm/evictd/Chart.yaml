apiVersion: v2
name: evictd
description: Holds the embedding tables of a training job to one memory budget
type: application
version: 0.2.0
appVersion: 0.2.0
