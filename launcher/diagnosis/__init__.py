"""From evidence to a verdict. Pure: nothing here looks at a process or a clock."""
