"""From samples to peaks and maps: preprocessing, beamforming and the Radon transform."""
