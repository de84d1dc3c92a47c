"""Models, local steps, mixing, distillation and augmentation."""
