"""Where the time goes: Inductor's launches, timing and the roofline."""
