name: tpu
