//! The scheduler's shell and disk. The journal goes through its real format.

use std::time::Duration;

use whimbrel_protocol::ClusterId;
use whimbrel_scheduler::{
    journal::format,
    machine::{Event, Instruction, Machine, Mark, Settings},
};

use super::{Action, Check, World, network::End};

pub(super) const WORKER_TIMEOUT: Duration = Duration::from_secs(5);
pub(super) const ALLOWED_FAILURES: u32 = 1;
const TICK: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Scheduler {
    pub machine: Option<Machine>,
    /// Counts its starts.
    pub life: u32,
    pub disk_full: bool,
    journalled: bool,
    started_at: Duration,
    disk: Vec<u8>,
    /// Written, and not yet synced.
    pending: Vec<u8>,
    mark: Mark,
    flush_planned: bool,
    sync_planned: bool,
}

impl Scheduler {
    pub(super) fn new(journalled: bool) -> Self {
        Self { journalled, ..Self::default() }
    }

    fn write_snapshot(&mut self, machine: &Machine) {
        self.disk = format::header();
        format::encode_commit(&machine.snapshot(), &mut self.disk);
        self.disk.extend(format::seal());
        self.pending.clear();
    }
}

impl World {
    pub(super) fn start_scheduler(&mut self) -> Check {
        let settings = Settings {
            allowed_failures: ALLOWED_FAILURES,
            worker_timeout: WORKER_TIMEOUT,
            client_timeout: 4 * WORKER_TIMEOUT,
            inline_budget_bytes: [0, 200, 1 << 20][self.rng.usize(..3)],
            steps_per_turn: [1, 3, 4096][self.rng.usize(..3)],
            journalled: self.scheduler.journalled,
            ..Settings::default()
        };
        let mut machine = Machine::new(settings, ClusterId(uuid::Uuid::from_u128(self.rng.u128(..))));
        let scheduler = &mut self.scheduler;
        if scheduler.disk.is_empty() {
            scheduler.write_snapshot(&machine);
        } else {
            let read = format::read(&scheduler.disk[..], scheduler.disk.len() as u64, |records| {
                machine.restore(records)
            });
            scheduler
                .disk
                .truncate(read.map_err(|fault| format!("the journal does not open: {fault:?}"))? as usize);
        }
        (scheduler.machine, scheduler.started_at, scheduler.mark) = (Some(machine), self.now, Mark(0));
        self.plan(Duration::ZERO, Action::Scheduler(self.scheduler.life, Event::Tick));
        Ok(())
    }

    /// `kill -9`: any part of what was not synced may have reached the disk.
    pub(super) fn kill_scheduler(&mut self) {
        let scheduler = &mut self.scheduler;
        if scheduler.machine.take().is_none() {
            return;
        }
        let reached = self.rng.usize(..=scheduler.pending.len());
        scheduler.disk.extend(scheduler.pending.drain(..).take(reached));
        (scheduler.flush_planned, scheduler.sync_planned) = (false, false);
        for link in self.network.open_links() {
            self.cut(link, Duration::from_millis(100));
        }
        self.scheduler.life += 1;
        let downtime = self.up_to(Duration::from_secs(1));
        self.plan(downtime, Action::SchedulerStart);
    }

    pub(super) fn scheduler_handles(&mut self, life: u32, event: Event) -> Check {
        let scheduler = &mut self.scheduler;
        let Some(machine) = scheduler.machine.as_mut().filter(|_| life == scheduler.life) else {
            return Ok(());
        };
        let ticked = matches!(event, Event::Tick);
        machine.handle(self.now - scheduler.started_at, event);
        if ticked {
            self.plan(TICK, Action::Scheduler(life, Event::Tick));
        }
        // The real shell handles all the events that are at hand before it flushes.
        if self.rng.u8(..4) > 0 {
            return self.scheduler_flushes(life);
        }
        if !std::mem::replace(&mut self.scheduler.flush_planned, true) {
            let delay = self.up_to(self.faults.longest_delay);
            self.plan(delay, Action::SchedulerFlush(life));
        }
        Ok(())
    }

    pub(super) fn scheduler_flushes(&mut self, life: u32) -> Check {
        let scheduler = &mut self.scheduler;
        let Some(machine) = scheduler.machine.as_mut().filter(|_| life == scheduler.life) else {
            return Ok(());
        };
        scheduler.flush_planned = false;
        let mut instructions = Vec::new();
        machine.flush(&mut instructions);
        machine.validate().map_err(|fault| format!("in the scheduler, {fault}"))?;
        if machine.is_behind() {
            scheduler.flush_planned = true;
            let delay = self.up_to(self.faults.longest_delay);
            self.plan(delay, Action::SchedulerFlush(life));
        }
        self.check_gangs_start_whole(&instructions)?;
        for instruction in instructions {
            self.carry_out(instruction)?;
        }
        if self.scheduler.journalled && !self.scheduler.disk_full && self.rng.u8(..64) == 0 {
            let machine = self.scheduler.machine.take().ok_or("the scheduler is down")?;
            self.scheduler.write_snapshot(&machine);
            self.scheduler.machine = Some(machine);
        }
        Ok(())
    }

    fn carry_out(&mut self, instruction: Instruction) -> Check {
        match instruction {
            Instruction::ToClient(link, messages) => match self.network.end(link) {
                End::Client(client) => self.send(link, Action::ToClient(link, client, messages)),
                End::Worker(_) => return Err("a worker was sent a client's messages".into()),
            },
            Instruction::ToWorker(link, messages) => match self.network.end(link) {
                End::Worker(worker) => self.send(link, Action::ToWorker(link, worker, messages)),
                End::Client(_) => return Err("a client was sent a worker's messages".into()),
            },
            Instruction::Disconnect(link) => self.hang_up(link),
            Instruction::Probe(contact) => {
                if self.workers.iter().any(|worker| worker.id() == contact.id && worker.refuses_connections())
                {
                    let delay = self.up_to(self.faults.longest_delay);
                    self.plan(delay, Action::Scheduler(self.scheduler.life, Event::WorkerDead(contact.id)));
                }
            }
            Instruction::Journal(mark, records) => {
                format::encode_commit(&records, &mut self.scheduler.pending);
                self.scheduler.mark = mark;
                self.plan_sync();
            }
            Instruction::Archive(_) => return Err("the archive was used with no job".into()),
            Instruction::Inspect(..) => return Err("the scheduler was asked nothing".into()),
            Instruction::Shutdown => return Err("the scheduler shut down unasked".into()),
        }
        Ok(())
    }

    fn plan_sync(&mut self) {
        if !std::mem::replace(&mut self.scheduler.sync_planned, true) {
            let delay = if self.scheduler.disk_full { TICK } else { self.up_to(Duration::from_millis(500)) };
            self.plan(delay, Action::SchedulerSync(self.scheduler.life));
        }
    }

    pub(super) fn scheduler_syncs(&mut self, life: u32) -> Check {
        let scheduler = &mut self.scheduler;
        if life != scheduler.life {
            return Ok(());
        }
        scheduler.sync_planned = false;
        if scheduler.disk_full {
            self.plan_sync();
            return self.scheduler_handles(life, Event::JournalFailing("the disk is full".into()));
        }
        scheduler.disk.append(&mut scheduler.pending);
        scheduler.disk.extend(format::seal());
        let mark = scheduler.mark;
        self.scheduler_handles(life, Event::Durable(mark))
    }
}
