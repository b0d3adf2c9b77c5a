name: mnist
batch: 64
channels: 1
side: 28
classes: 10
mean: [0.1307]
std: [0.3081]
check_batch: 16
