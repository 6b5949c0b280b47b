"""How the ranks and their front ends learn that a call or a step has failed somewhere."""
