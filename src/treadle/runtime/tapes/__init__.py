"""Recording launches, and differentiating them in both modes. Start with `tape`, then `journal`."""
