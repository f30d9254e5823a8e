"""digits.py with 3 virtual ranks: the same bits as that script on 3 ranks, on 1, 2 or 3 processes.

Either script resumes the other's run directory.

    torchrun --standalone --nproc-per-node 2 examples/virtual_ranks.py runs/digits
"""

import torch
from digits import Augmented, build_model, parse_arguments, report, split_digits

import dist_repro
from dist_repro.torch import DataLoader, VirtualRanks


def main():
    args = parse_arguments(__doc__)
    job = dist_repro.init(args.seed)
    device = torch.device("cuda", job.local_rank) if args.cuda else torch.device("cpu")
    if args.cuda:
        torch.cuda.set_device(device)
        torch.distributed.init_process_group("nccl")  # optional: without it, gradients pass through the host

    with dist_repro.shared("setup"):
        train, held_out = split_digits()
        model = build_model().to(device)
    ranks = VirtualRanks(3, model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs)
    loader = DataLoader(Augmented(train), 16, shuffle=True, num_workers=args.workers, virtual_ranks=ranks.count)

    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
    run = dist_repro.Run(args.path, state, save_every=25)
    if run.resume() and job.rank == 0:
        print(f"resumed at step {run.steps_done} on {job.world_size} processes", flush=True)

    for epoch in run.epochs(args.epochs):
        for batch in run.steps(loader):
            optimizer.zero_grad()
            for x, y in ranks.each(batch):
                loss = torch.nn.functional.cross_entropy(model(x.to(device)), y.to(device))
                loss.backward()
                mean_loss = ranks.mean(loss)
            optimizer.step()
            if job.rank == 0 and loader.position == len(loader) // 2:
                print(f"epoch {epoch}, batch {loader.position} of {len(loader)}: mean loss {mean_loss:.4f}", flush=True)
        scheduler.step()
    run.save()
    if job.rank == 0:
        report(model, held_out, device)


if __name__ == "__main__":
    main()
