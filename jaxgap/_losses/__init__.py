"""Gap losses: generic, Fenchel-Young and transport."""
