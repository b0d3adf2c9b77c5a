name: nvtx
