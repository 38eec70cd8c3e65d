# Row convolution and its gradients.
#
# Offers: nothing. Python calls it.
# May use: base, host.

include "tiles.pyx"
include "driver.pyx"
