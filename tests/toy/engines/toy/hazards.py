from rankstep.hazards import Era, Hazard

HAZARDS = (Hazard("stalls", "it stalls", "it waits", "all", Era(), ("hurry",)),)
NOT_COVERED = ()
