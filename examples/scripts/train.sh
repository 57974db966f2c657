#!/usr/bin/env bash
# pytest-memleak run --stop -- bash train.sh SITUATION broken|fixed
set -euo pipefail
cd "$(dirname "$0")"
case "$1" in
    epoch_climb | two_ranks | no_sampler)
        python -m torch.distributed.run --nproc-per-node 2 \
            --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 train.py "$@" ;;
    *) python train.py "$@" ;;
esac
