//! Usage by day. Each run of a gateway keeps a sheet of its own for each day, and only ever raises
//! its totals. A sheet can so be stored or passed on any number of times, and counts once.

use std::collections::BTreeMap;

use jiff::civil::Date;

use crate::services::tenants::{Sums, Usage, UsageRow};

/// A day, and the run that counted it.
pub type SheetId = (Date, String);
/// The revision that somebody holds of each sheet.
pub type Index = BTreeMap<SheetId, i64>;
/// Group, tenant, pool and model; GPU seconds, requests, their bytes, replies' bytes, seconds waited.
type Line<Name> = (Name, Name, Name, Name, f64, u64, u64, u64, f64);

#[derive(Clone, Debug, PartialEq)]
pub struct Sheet {
    pub id: SheetId,
    pub revision: i64,
    /// A JSON list of [`Line`]s.
    pub lines: String,
}

impl Sheet {
    /// Each line's group, tenant, pool and model, with their usage.
    pub fn read(&self) -> serde_json::Result<impl Iterator<Item = ([String; 4], Usage)>> {
        Ok(serde_json::from_str::<Vec<Line<String>>>(&self.lines)?.into_iter().map(from_line))
    }
}

fn to_line<'a>([group, tenant, pool, model]: [&'a str; 4], usage: &Usage) -> Line<&'a str> {
    let &Usage { gpu_seconds, requests, request_bytes, reply_bytes, wait_seconds, .. } = usage;
    (group, tenant, pool, model, gpu_seconds, requests, request_bytes, reply_bytes, wait_seconds)
}

fn from_line(line: Line<String>) -> ([String; 4], Usage) {
    let (
        group,
        tenant,
        pool,
        model,
        gpu_seconds,
        requests,
        request_bytes,
        reply_bytes,
        wait_seconds,
    ) = line;
    let usage =
        Usage { gpu_seconds, requests, request_bytes, reply_bytes, wait_seconds, failures: 0 };
    ([group, tenant, pool, model], usage)
}

pub struct Daybook {
    run: String,
    /// Days that are over stay in case the clock is set back, until there are too many.
    days: BTreeMap<Date, Day>,
}

#[derive(Default)]
struct Day {
    run: String,
    revision: i64,
    by_group: BTreeMap<String, Sums>,
}

const OPEN_DAYS: usize = 2;
const UNDATED: &str = "since ";

/// A sheet holds usage from this day to its own.
pub fn first_day((day, run): &SheetId) -> Date {
    run.strip_prefix(UNDATED).and_then(|since| since.parse().ok()).unwrap_or(*day)
}

impl Daybook {
    pub fn new() -> Daybook {
        Daybook { run: format!("{:016x}", rand::random::<u64>()), days: BTreeMap::new() }
    }

    /// For what was counted `since` some day with no record of the days.
    pub fn undated(since: Date) -> Daybook {
        Daybook { run: format!("{UNDATED}{since}"), days: BTreeMap::new() }
    }

    pub fn run(&self) -> &str {
        &self.run
    }

    /// Returns the day's sheet with `rows` added.
    pub fn book(
        &mut self,
        date: Date,
        rows: Vec<UsageRow>,
        group_of: impl Fn(&str) -> String,
    ) -> Sheet {
        if !self.days.contains_key(&date) && self.days.len() >= OPEN_DAYS {
            self.days.pop_first();
            // Should that day come again, its old sheet must stand.
            self.run = Daybook::new().run;
        }
        let day = self
            .days
            .entry(date)
            .or_insert_with(|| Day { run: self.run.clone(), ..Day::default() });
        day.revision += 1;
        rows.into_iter()
            .for_each(|row| day.by_group.entry(group_of(&row.tenant)).or_default().add(row));
        let lines = day.by_group.iter().flat_map(|(group, sums)| {
            sums.iter()
                .map(|([tenant, pool, model], usage)| to_line([group, tenant, pool, model], usage))
        });
        let lines = serde_json::to_string(&lines.collect::<Vec<_>>()).unwrap_or_default();
        Sheet { id: (date, day.run.clone()), revision: day.revision, lines }
    }
}

/// The sheets of which `holder` has a later revision than `other`, the newest first.
pub fn ahead<'a>(holder: &'a Index, other: &'a Index) -> impl Iterator<Item = &'a SheetId> {
    holder.iter().rev().filter(|(id, revision)| other.get(id) < Some(revision)).map(|(id, _)| id)
}

#[cfg(test)]
mod tests {
    use jiff::civil::date;

    use super::*;

    #[test]
    fn a_sheet_holds_its_days_totals_even_if_the_clock_goes_back() {
        let mut daybook = Daybook::new();
        let mut book = |day| {
            let usage = Usage { requests: 1, ..Usage::default() };
            let row = UsageRow { tenant: "t".into(), pool: "p".into(), model: "m".into(), usage };
            daybook.book(date(2026, 1, day), vec![row], |_| "g".into())
        };
        let sheets = [1, 2, 1, 3, 1].map(&mut book);
        assert_eq!((&sheets[2].id, sheets[2].revision), (&sheets[0].id, 2));
        assert_eq!(sheets[2].lines, r#"[["g","t","p","m",0.0,2,0,0,0.0]]"#);
        assert_ne!(sheets[4].id, sheets[0].id);
    }
}
