//! Siblings that wait for different servers drift apart, and must not owe each other for that.

use super::Tree;
use crate::{NodeId, Time, tuning::STARVING_AFTER};

impl Tree {
    /// Closes wide gaps between siblings. Those below a gap move together, and so keep their shares.
    pub fn level(&mut self, now: Time) {
        for parent in std::mem::take(&mut self.uneven) {
            let Some(node) = self.nodes.get_mut(parent) else { continue };
            node.is_uneven = false;
            let (mut lift, mut lifted, mut floor) = (0, Vec::new(), None);
            for &((time, _), id) in self.nodes[parent].children.iter().rev() {
                let child = &self.nodes[id];
                lift = lift.max(floor.map_or(0, |floor| floor - child.scale(self.credit) - time));
                floor = Some(time + lift - child.lead);
                lifted.extend((lift > 0).then_some((id, time + lift)));
            }
            for &(id, time) in lifted.iter().rev() {
                let place = self.nodes[id].place;
                self.nodes[parent].children.remove(&(place, id));
                self.enter(id, time);
            }
            if let Some(&(last, _)) = lifted.last().filter(|(id, _)| self.limits(*id).is_none()) {
                self.rescue(now, last);
            }
        }
    }

    /// This caller or line is passed over while its tenant uses its share elsewhere.
    fn rescue(&mut self, now: Time, id: NodeId) {
        let tenant = self.path(id).find(|&above| self.limits(above).is_some());
        let limits = tenant.and_then(|tenant| self.nodes[tenant].limits.as_mut());
        if let Some(limits) = limits.filter(|limits| now.since(limits.rescued_at) > STARVING_AFTER)
        {
            limits.rescued_at = now;
            self.favour(id, Some(now));
        }
    }
}
