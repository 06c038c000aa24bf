//! This scheduler's part, where several share the servers.

use super::Scheduler;
use crate::{Slice, TenantId, Time};

/// A part is not changed by less than this, since a change costs a look at every queue.
const WORTH_CHANGING: f64 = 0.01;

fn differs(old: f64, new: f64) -> bool {
    (new - old).abs() > WORTH_CHANGING * old
}

impl Scheduler {
    /// `usual` is for tenants that are added later.
    pub fn set_slices(
        &mut self,
        now: Time,
        usual: Slice,
        slices: impl Iterator<Item = (TenantId, Slice)>,
    ) {
        self.usual_slice = usual;
        let mut changed = Vec::new();
        for (id, slice) in slices {
            let Some(tenant) = self.tenants.get_mut(id) else { continue };
            let old = tenant.slice;
            tenant.slice.due = slice.due;
            if differs(old.part, slice.part)
                || old
                    .share
                    .zip(slice.share)
                    .map_or(old.share != slice.share, |(old, new)| differs(old, new))
            {
                tenant.set_spec(now, tenant.whole, slice);
                changed.push(id);
            }
        }
        self.reconsider(now, &changed, false);
    }

    /// The part of each window that is this scheduler's, by model and pool.
    pub fn set_window_parts(&mut self, now: Time, part: impl Fn(crate::ModelId, u8) -> f64) {
        for id in self.models.keys().collect::<Vec<_>>() {
            let mut changed = Vec::new();
            for lane in &mut self.models[id].lanes {
                let (part, host) = (part(id, lane.pool), &self.servers[lane.server]);
                if differs(lane.state.part, part) {
                    lane.state.part = part;
                    lane.configure(&host.spec, host.round_trip);
                    changed.push(lane.server);
                }
            }
            changed.iter().for_each(|&server| self.refresh_lane(now, id, server));
            if !changed.is_empty() {
                self.pump(now, id);
            }
        }
    }
}
