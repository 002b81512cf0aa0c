"""The arithmetic of meshes and of experts' buffers, which the trainer and the estimates share."""
