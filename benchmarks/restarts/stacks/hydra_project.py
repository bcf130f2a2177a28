"""A Hydra project writes to a dated folder, stops early, and tests its best checkpoint."""

import hydra
from project.training import train


@hydra.main(version_base="1.3", config_path="project/configs", config_name="train")
def main(config):
    train(config)


if __name__ == "__main__":
    main()
