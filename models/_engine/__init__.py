"""The Engine: requests, the scheduler, the page pool, and the decode step with its sampler."""
