"""Mathematics without devices: hologram encoding, twins, generators and solvers."""
