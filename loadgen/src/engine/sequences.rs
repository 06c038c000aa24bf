//! The ids, lengths and flags of sequences.

use std::{collections::HashSet, ops::Range};

use anyhow::ensure;
use parking_lot::Mutex;
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use tidegate_protos::inference::infer_parameter::ParameterChoice;

use crate::plan::{Sequences, values::Parameter};

const USUAL_LENGTH: u32 = 20;

pub struct Sequencer {
    settings: Sequences,
    ids: Range<u64>,
    has_text_ids: bool,
    /// Where each sequence of the input files lies among their samples.
    streams: Vec<Range<usize>>,
    state: Mutex<State>,
}

struct State {
    next_id: u64,
    started: usize,
    live: HashSet<u64>,
    random: SmallRng,
}

pub struct Sequence {
    id: u64,
    sent: usize,
    length: usize,
    samples: Option<Range<usize>>,
}

pub struct SequenceStep {
    pub id: u64,
    /// Of the input files.
    pub data: Option<usize>,
    pub parameters: [Parameter; 3],
}

impl Sequence {
    pub fn is_all_sent(&self) -> bool {
        self.sent >= self.length
    }
}

impl Sequencer {
    /// It takes part `index` of `count` of the ids, so that no two workloads or sites share one.
    pub fn new(
        settings: Sequences,
        (index, count): (u64, u64),
        has_text_ids: bool,
        streams: &[Range<usize>],
        seed: u64,
    ) -> Sequencer {
        let size = (settings.ids.1 - settings.ids.0) / count;
        let ids = settings.ids.0 + index * size..settings.ids.0 + (index + 1) * size;
        let random = SmallRng::seed_from_u64(seed);
        let state = State { next_id: ids.start, started: 0, live: HashSet::new(), random }.into();
        Sequencer { settings, ids, has_text_ids, streams: streams.into(), state }
    }

    /// Forgets the sequences of earlier levels.
    pub fn make_room(&self, at_once: usize) -> anyhow::Result<()> {
        let ids = self.ids.end - self.ids.start;
        ensure!(
            ids >= at_once as u64,
            "{at_once} sequences at once need more than {ids} ids; widen --sequence-id-range"
        );
        self.state.lock().live.clear();
        Ok(())
    }

    fn start(&self) -> Sequence {
        let state = &mut *self.state.lock();
        let mut ids = (state.next_id..self.ids.end).chain(self.ids.clone());
        let id = ids.find(|&id| state.live.insert(id)).unwrap_or(self.ids.start);
        let samples =
            state.started.checked_rem(self.streams.len()).map(|index| self.streams[index].clone());
        (state.next_id, state.started) = (id + 1, state.started + 1);
        let length = match (self.settings.length, &samples) {
            (None, Some(samples)) => samples.len(),
            (length, _) => {
                let factor = 1.0 + self.settings.variation * state.random.random_range(-1.0..=1.0);
                (f64::from(length.unwrap_or(USUAL_LENGTH)) * factor).round() as usize
            }
        };
        Sequence { id, sent: 0, length, samples }
    }

    /// The next step of the sequence in `slot`, or of a new one. `ends_now` cuts it short.
    pub fn step(&self, slot: &mut Option<Sequence>, ends_now: bool) -> SequenceStep {
        let sequence = slot.get_or_insert_with(|| self.start());
        let (id, index) = (sequence.id, sequence.sent);
        sequence.sent += 1;
        let is_last = ends_now || sequence.is_all_sent();
        let id_value = match i64::try_from(id) {
            _ if self.has_text_ids => ParameterChoice::StringParam(id.to_string()),
            Ok(id) => ParameterChoice::Int64Param(id),
            Err(_) => ParameterChoice::Uint64Param(id),
        };
        let parameters = [
            Parameter("sequence_id".into(), id_value),
            Parameter("sequence_start".into(), ParameterChoice::BoolParam(index == 0)),
            Parameter("sequence_end".into(), ParameterChoice::BoolParam(is_last)),
        ];
        let data = sequence.samples.as_ref().map(|samples| samples.start + index % samples.len());
        SequenceStep { id, data, parameters }
    }

    /// Frees the id, once the last step has its reply.
    pub fn end(&self, slot: &mut Option<Sequence>) {
        if let Some(sequence) = slot.take() {
            self.state.lock().live.remove(&sequence.id);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_come_round_again_but_never_while_in_use() {
        let settings = Sequences { length: None, variation: 0.0, live: 1, ids: (1, 7) };
        let sequencer = Sequencer::new(settings, (1, 2), false, &[0..1, 1..3], 0);
        let (mut stuck, mut slot) = (None, None);
        sequencer.step(&mut stuck, false);
        let steps = [(); 4].map(|()| {
            let step = sequencer.step(&mut slot, false);
            sequencer.end(&mut slot.take_if(|sequence| sequence.is_all_sent()));
            (step.id, step.data.unwrap())
        });
        assert_eq!(steps, [(5, 1), (5, 2), (6, 0), (5, 1)]);
        assert!(sequencer.make_room(4).is_err());
    }
}
