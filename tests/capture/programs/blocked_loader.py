"""One rank whose second loader worker blocks in mid-epoch, under the start method given."""

import sys
import time

import torch
import torch.distributed as dist


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        time.sleep({0: 4, 5: 600}.get(index, 0))
        return index


if __name__ == "__main__":
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    list(torch.utils.data.DataLoader(Rows(), num_workers=2, multiprocessing_context=sys.argv[1]))
