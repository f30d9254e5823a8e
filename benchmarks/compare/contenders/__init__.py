"""One file for each tool, with `train(path, workers, save_every)`. It resumes if it can, and returns the model.

A line that ends in `# +` is there only to repeat and to resume.
"""

CONTENDERS = {
    "plain": "PyTorch",
    "torchdata": "torchdata",
    "lightning": "Lightning",
    "accelerate": "Accelerate",
    "hf_trainer": "HF Trainer",
    "ours": "dist_repro",
    "virtual": "with virtual ranks",
    "ours_lightning": "Lightning with dist_repro",
    "ours_hf_trainer": "HF Trainer with dist_repro",
}
