"""Which tokens run in each step, and in which pages. Plain Python and NumPy: nothing here touches a device."""
