# Two FPGA boards, one process each.
accelerator: fpga
topology:
  processes_per_node: 2
job:
  command: [printenv, FPGA_BOARDS, FPGA_MHZ]
