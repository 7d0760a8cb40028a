"""The only code that calls torch.distributed: the world, meshes, groups and collectives."""
