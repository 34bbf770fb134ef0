//! Handles what the agent sends: orders, heartbeats, input, and acknowledgements of output.

use std::io;

use mpictl_proto::v1::{self as pb, news, order, to_ranks, to_shepherd};

use super::{Driver, descendants};
use crate::rank_set::{Effect, Event, STUCK_SHEPHERD};
use crate::shepherd::agent_link::AgentEvent;
use crate::shepherd::own_process::now;
use crate::shepherd::poller::PollToken;

impl Driver {
    /// Gives up the share if the lease guard has begun to kill, whatever renewals are waiting. Call it
    /// before reporting an exit, so that no rank is blamed for the guard's SIGKILL.
    pub(super) fn abandon_if_overdue(&mut self) -> io::Result<()> {
        if !self.lease_guard.is_overdue() {
            return Ok(());
        }
        // The waiting beats show who was silent. If they renew the lease, it was the shepherd.
        self.agent.receive(PollToken::Control, &mut self.agent_events)?;
        for event in &self.agent_events {
            if let AgentEvent::Control(to_shepherd::Message::Beat(beat)) = event {
                self.rank_set.handle(Event::Beat(*beat), now(), &mut self.effects);
            }
        }
        self.rank_set.tick(now(), &mut self.effects);
        self.handle(Event::Abandon(STUCK_SHEPHERD.into()));
        Ok(())
    }

    pub(super) fn handle_agent_event(&mut self, event: AgentEvent) -> io::Result<()> {
        use to_shepherd::Message::{Beat, Order, Repeat, Setup};
        match event {
            AgentEvent::ControlOpened | AgentEvent::Control(Repeat(_)) => {
                self.handle(Event::Repeat)
            }
            AgentEvent::ControlClosed => self.handle(Event::AgentGone),
            AgentEvent::Control(Beat(beat)) => {
                self.shared_memory.update_usage(descendants);
                self.handle(Event::Beat(beat));
            }
            AgentEvent::Control(Order(pb::Order { kind: Some(order::Kind::Trace(_)) })) => {
                let rank = |pid| Some((self.launcher.process(self.rank_set.slot_of(pid)?)?, pid));
                let answer =
                    self.tracer.start(self.rank_set.live_pids().filter_map(rank).collect());
                self.effects.extend(answer.map(news::Kind::Traced).map(Effect::Send));
            }
            AgentEvent::Control(Order(pb::Order { kind: Some(order) })) => {
                // A rank that is already dead was not stopped by us.
                if matches!(order, order::Kind::Stop(_)) {
                    self.collect_exits()?;
                    self.commands.hang_up();
                }
                if let order::Kind::World(world) = &order
                    && self.rank_set.is_new_world(world)
                {
                    self.launcher.add_world(world, &mut self.pmi);
                    self.pmix.add_world(world);
                }
                self.handle(Event::Order(order));
            }
            AgentEvent::Control(Setup(_) | Order(_)) => {}
            AgentEvent::StreamsOpened => {
                self.output.window.rewind();
                if let Some((_, input)) = &mut self.input {
                    input.rewind();
                }
            }
            AgentEvent::Streams(to_ranks::Message::Delivered(last)) => {
                self.output.window.delivered(last)
            }
            AgentEvent::Streams(to_ranks::Message::Input(data)) => {
                if let Some((_, input)) = &mut self.input {
                    input.receive(data);
                }
            }
        }
        Ok(())
    }
}
