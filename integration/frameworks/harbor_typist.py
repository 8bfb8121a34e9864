"""An agent that drives a terminal as Terminus does, with fixed keys in place of a model."""

from harbor.agents.nop import NopAgent
from harbor.agents.terminus_2.tmux_session import TmuxSession


class Typist(NopAgent):
    async def setup(self, environment):
        log = self.environment_logs_dir / "terminal.log"
        self.terminal = TmuxSession("typist", environment, log, None, None, user=environment.default_user)
        await self.terminal.start()

    async def run(self, instruction, environment, context):
        await self.terminal.send_keys(["tty | tee /tmp/terminal", "Enter"], block=True)
        (self.logs_dir / "screen.txt").write_text(await self.terminal.capture_pane())
