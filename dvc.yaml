# Stages read their settings from params.yaml, and pipeline/stages/layout.py holds these paths for the code.
stages:
  # Every timing depends on machine.json, so a clone or a shared cache cannot bring another machine's timings.
  fingerprint:
    cmd: sh scripts/python -m pipeline.stages.fingerprint
    always_changed: true
    outs:
      - results/fingerprint:
          cache: false

  data:
    matrix:
      input: ${inputs}
    cmd: sh scripts/python -m pipeline.stages.data ${item.input}
    params: [net, data, root, overrides]
    deps:
      - results/fingerprint/data-${item.input}.json
      - conf/config.yaml
      - conf/data
      - conf/net/${net}.yaml
      - conf/input/${item.input}.yaml
      - pipeline/config
      - pipeline/data
      - pipeline/record/folder.py
      - pipeline/stages/data.py
      - pipeline/stages/layout.py
    outs:
      - results/data/${item.input}

  run_torch:
    matrix:
      model: ${torch}
      input: ${inputs}
    cmd: &run sh scripts/python -m pipeline.stages.run ${item.model} ${item.input}
    params: &run_params [net, data, device, sync, profiler, threads, seed, epochs, overrides]
    deps:
      - results/fingerprint/machine.json
      - results/fingerprint/net.json
      - results/data/${item.input}
      - conf/config.yaml
      - conf/model/${item.model}.yaml
      - conf/input/${item.input}.yaml
      - conf/net/${net}.yaml
      - conf/device
      - conf/sync
      - conf/profiler
      - models/crf.py
      - models/lenet.py
      - pipeline/check
      - pipeline/config
      - pipeline/data
      - pipeline/diagnose
      - pipeline/load
      - pipeline/measure
      - pipeline/record
      - pipeline/trace
      - pipeline/stages/layout.py
      - pipeline/stages/run.py
    outs: &run_outs
      - results/runs/${item.model}-${item.input}

  run_kernels:
    matrix:
      model: ${kernels}
      input: ${inputs}
    cmd: *run
    params: *run_params
    deps:
      - results/fingerprint/machine.json
      - results/fingerprint/net.json
      - results/data/${item.input}
      - conf/config.yaml
      - conf/model/${item.model}.yaml
      - conf/input/${item.input}.yaml
      - conf/net/${net}.yaml
      - conf/device
      - conf/sync
      - conf/profiler
      - kernels/build.py
      - kernels/conv2d.py
      - kernels/dense.py
      - kernels/isa.py
      - kernels/registry.py
      - kernels/rules.py
      - kernels/csrc/arithmetic.h
      - kernels/csrc/binding
      - kernels/csrc/${item.model}
      - models
      - pipeline/check
      - pipeline/config
      - pipeline/data
      - pipeline/diagnose
      - pipeline/load
      - pipeline/measure
      - pipeline/record
      - pipeline/trace
      - pipeline/stages/layout.py
      - pipeline/stages/run.py
    outs: *run_outs

  run_own:
    matrix:
      model: ${own}
      input: ${inputs}
    cmd: sh scripts/python -m pipeline.stages.run ${item.model.name} ${item.input}
    params: *run_params
    deps:
      - results/fingerprint/machine.json
      - results/fingerprint/net.json
      - results/data/${item.input}
      - conf/config.yaml
      - conf/model/own.yaml
      - results/fingerprint/own/${item.model.name}.json
      - conf/input/${item.input}.yaml
      - conf/net/${net}.yaml
      - conf/device
      - conf/sync
      - conf/profiler
      - models/crf.py
      - models/lenet.py
      - pipeline/check
      - pipeline/config
      - pipeline/data
      - pipeline/diagnose
      - pipeline/load
      - pipeline/measure
      - pipeline/record
      - pipeline/trace
      - pipeline/stages/layout.py
      - pipeline/stages/run.py
    outs:
      - results/runs/${item.model.name}-${item.input}

  # The runs above happen minutes apart, so speed-ups come from here: all the models, interleaved.
  speed:
    matrix:
      input: ${inputs}
    cmd: sh scripts/python -m pipeline.stages.speed ${item.input}
    params: [net, torch, kernels, own, data, device, threads, seed, overrides]
    deps:
      - results/fingerprint/machine.json
      - results/fingerprint/net.json
      - results/data/${item.input}
      - conf/config.yaml
      - conf/model
      - results/fingerprint/own
      - conf/input/${item.input}.yaml
      - conf/net/${net}.yaml
      - conf/device
      - kernels
      - models
      - pipeline/check
      - pipeline/config
      - pipeline/data
      - pipeline/load
      - pipeline/measure
      - pipeline/record
      - pipeline/stages/layout.py
      - pipeline/stages/speed.py
    outs:
      - results/speeds/${item.input}

  report:
    cmd: sh scripts/python -m pipeline.stages.report
    params: [inputs, torch, kernels, own]
    deps:
      - results/fingerprint/machine.json
      - results/runs
      - results/speeds
      - pipeline/report
      - pipeline/track/fields.py
      - pipeline/stages/layout.py
      - pipeline/stages/report.py
    outs:
      - reports/index.html
      - reports/profiles
      - results/plots
    metrics:
      - results/metrics

  # The store is no output: it may be remote, and it outlives any one result. Known results are skipped.
  aggregate:
    cmd: sh scripts/python -m pipeline.stages.aggregate
    always_changed: true
    deps:
      - reports/index.html

plots:
  - results/plots/loss-mnist.csv: &loss
      x: step
      y: [builtin, naive, custom, compiled]
      y_label: training loss
  - results/plots/loss-imagenet.csv: *loss
  - results/plots/speedups.csv:
      template: bar_horizontal
      x: speedup
      y: case
      x_label: speed-up over builtin
