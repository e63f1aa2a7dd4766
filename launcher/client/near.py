"""Follow nodes that need no route: this process's own, or all that share the run directory."""

from launcher.client.requests import Requests
from launcher.client.state import Condition, NodeFacts
from launcher.model import protocol as p
from launcher.transport.link import Link


class Near:
    def __init__(self, link: Link, requests: Requests) -> None:
        self.link, self.requests = link, requests
        self.condition: Condition = p.Preparing()

    def links(self) -> list[Link]:
        return [self.link]

    def links_to_agents(self) -> list[Link]:
        return [self.link]

    def facts(self) -> tuple[NodeFacts, ...]:
        return (NodeFacts("", self.condition),)

    def step(self) -> None:
        for message in self.link.receive():
            if isinstance(message, p.Answer):
                self.requests.hear(self.link, message)
            elif isinstance(message, Condition):
                self.condition = message

    def close(self) -> None:
        self.link.close()
