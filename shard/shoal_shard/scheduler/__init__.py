"""Which tokens run in each step. Plain Python and NumPy: nothing here touches a device."""
