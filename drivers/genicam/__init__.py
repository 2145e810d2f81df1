"""Any GenICam camera, through harvesters and the manufacturer's GenTL producer."""
