//! A modelled Triton: a queue per model, a dynamic batcher, and GPUs that take turns at them.

use std::collections::VecDeque;

use tidegate_scheduler::{Batches, PermitId, Statistics, Time};

use super::{Change, Model, Server};

#[derive(Clone, Copy, Debug)]
pub struct Work {
    /// `None` for traffic that bypasses the scheduler.
    pub permit: Option<PermitId>,
    pub model: usize,
    pub rows: u32,
    pub is_poison: bool,
    pub arrived: Time,
}

#[derive(Debug)]
pub struct Batch {
    pub work: Vec<Work>,
    pub seconds: f64,
}

pub struct Triton {
    pub spec: Server,
    pub fault: Option<Change>,
    /// Counts crashes, so that what was under way before one is ignored.
    pub life: u32,
    pub statistics: Vec<Statistics>,
    queues: Vec<VecDeque<Work>>,
    idle_gpus: u32,
}

impl Triton {
    pub fn new(spec: Server, models: usize) -> Triton {
        Triton {
            spec,
            fault: None,
            life: 0,
            statistics: vec![Statistics::default(); models],
            queues: vec![VecDeque::new(); models],
            idle_gpus: spec.gpus,
        }
    }

    pub fn crash(&mut self) {
        *self = Triton {
            fault: Some(Change::Crash),
            life: self.life + 1,
            ..Triton::new(self.spec, self.queues.len())
        };
    }

    pub fn accept(&mut self, work: Work) {
        self.queues[work.model].push_back(work);
    }

    /// The next batch, or else when one that is held back will be due.
    pub fn start(&mut self, now: Time, models: &[Model]) -> Result<Batch, Option<Time>> {
        if self.idle_gpus == 0 || matches!(self.fault, Some(Change::Freeze | Change::HangGpu)) {
            return Err(None);
        }
        let due = self.queues.iter().zip(models).filter_map(|(queue, model)| {
            let (first, mut rows) = (queue.front()?, 0);
            let is_full = queue.iter().any(|work| {
                rows += work.rows;
                rows >= model.max_batch
            });
            Some((
                first.arrived.plus(if is_full { 0.0 } else { model.delay_ms.unwrap_or(0.0) / 1e3 }),
                first.model,
            ))
        });
        let (at, index) = due.min().ok_or(None)?;
        if at > now {
            return Err(Some(at));
        }
        let (model, queue, mut rows) = (&models[index], &mut self.queues[index], 0);
        let fitting = queue.iter().take_while(|work| {
            rows += work.rows;
            rows <= model.max_batch && model.delay_ms.is_some()
        });
        let work: Vec<_> = queue.drain(..fitting.count().max(1)).collect();
        self.idle_gpus -= 1;
        Ok(Batch {
            seconds: model.seconds(work.iter().map(|work| work.rows).sum()) / self.spec.speed,
            work,
        })
    }

    pub fn finish(&mut self, now: Time, batch: &Batch) {
        self.idle_gpus += 1;
        let (statistics, rows) = (
            &mut self.statistics[batch.work[0].model],
            batch.work.iter().map(|work| u64::from(work.rows)).sum(),
        );
        statistics.batches.push(Batches { rows, count: 1, seconds: batch.seconds });
        statistics.requests += batch.work.len() as u64;
        statistics.request_seconds +=
            batch.work.iter().map(|work| now.since(work.arrived)).sum::<f64>();
    }
}
