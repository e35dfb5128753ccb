"""Labels, images, benchmarks and shots. Only the dataset, data loader, sampler and transforms use torch."""
