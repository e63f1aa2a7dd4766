"""Install our .pth file and our Hydra plugin beside the package, which pyproject.toml has no way
to ask for."""

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithPth(build_py):
    def run(self) -> None:
        super().run()
        # An editable wheel takes nothing from the build folder.
        folder = self.get_finalized_command("install").install_lib
        top = folder if self.editable_mode else self.build_lib
        self.copy_file("launcher/worker/boot/rank_launcher-boot.pth", top)
        self.mkpath(f"{top}/hydra_plugins")
        self.copy_file("launcher/hydra_plugin/entry.py", f"{top}/hydra_plugins/rank_launcher.py")


setup(cmdclass={"build_py": BuildWithPth})
