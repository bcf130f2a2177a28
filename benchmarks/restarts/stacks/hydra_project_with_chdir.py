"""The Hydra project makes its dated folder the working folder, and writes to relative paths."""

import hydra
from project.training import train


@hydra.main(version_base="1.3", config_path="project/configs", config_name="train_with_chdir")
def main(config):
    train(config)


if __name__ == "__main__":
    main()
