//! Adaptive scaling for a cluster that starts its own workers, and waits for them to join.

use std::time::Instant;

use whimbrel_client::{Error, raw::Core};

use super::{Group, Planner, Sizing, retire, survey};

pub struct Advisor(Planner);

/// What the cluster is to do.
pub struct Advice {
    /// How many groups it should have, if that is more than it has.
    pub wanted: usize,
    /// The groups whose workers have handed over their results and ended.
    pub retired: Vec<String>,
}

impl Advisor {
    /// `slots` are those of one group, or 0 if they are not known.
    pub fn new(slots: u32) -> Self {
        Self(Planner::with_slots(slots.into()))
    }

    /// Retires the groups that are spare. `names` come in the order of their start.
    pub async fn advise(
        &mut self,
        scheduler: &Core,
        sizing: &Sizing,
        names: &[String],
    ) -> Result<Advice, Error> {
        let (known, demand) = survey(scheduler).await?;
        let groups = names.iter().map(|name| Group::named(name, &known));
        let groups: Vec<_> = groups.filter(|group| !group.workers.is_empty()).collect();
        let plan = self.0.plan(Instant::now(), sizing, &demand, &groups);
        Ok(match plan.stop.is_empty() {
            true => Advice { wanted: groups.len() + plan.start, retired: Vec::new() },
            false => Advice { wanted: 0, retired: retire(scheduler, &plan.stop).await? },
        })
    }
}
