//! Usage over a period, summed by what the reader asks for.

use anyhow::{Context, ensure};
use foldhash::HashMap;
use jiff::civil::Date;
use serde::{Deserialize, Serialize, ser::SerializeMap};
use tidegate_protos::text::csv_cell;

use super::daybook::{Sheet, SheetId, first_day};
use crate::services::tenants::Usage;

const MOST_ROWS: usize = 2_000_000;

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Column {
    Group,
    Tenant,
    Pool,
    Model,
    Day,
    Month,
}

/// Both days are included, and are UTC's.
#[derive(Clone, Copy, Debug, Default)]
pub struct Period {
    pub from: Option<Date>,
    pub to: Option<Date>,
}

impl Period {
    /// Each end is a day or a month.
    pub fn parse(from: Option<&str>, to: Option<&str>) -> anyhow::Result<Period> {
        let parse = |text: &str, of_month: fn(Date) -> Date| {
            let day = |text: &str| Date::strptime("%Y-%m-%d", text.trim());
            let parsed = day(text).or_else(|_| day(&format!("{}-01", text.trim())).map(of_month));
            parsed.ok().filter(|day| day.year() >= 1970).with_context(|| {
                format!("{text:?} is no day or month; write it as 2026-01-31 or 2026-01")
            })
        };
        let from = from.map(|text| parse(text, Date::first_of_month)).transpose()?;
        let to = to.map(|text| parse(text, Date::last_of_month)).transpose()?;
        ensure!(
            from.zip(to).is_none_or(|(from, to)| from <= to),
            "the period ends before it begins"
        );
        Ok(Period { from, to })
    }
}

pub struct Bill {
    period: Period,
    by: Vec<Column>,
    /// A year has a million rows and only some thousand names, so rows hold their numbers.
    names: HashMap<String, u32>,
    sums: HashMap<[u32; 6], Usage>,
    /// Why some usage may be missing.
    pub warnings: Vec<String>,
}

struct Row<'a> {
    by: &'a [Column],
    names: [&'a str; 6],
    usage: &'a Usage,
}

impl Bill {
    pub fn new(period: Period, columns: &[Column]) -> Bill {
        let mut by = Vec::new();
        for column in columns {
            by.extend((!by.contains(column)).then_some(*column));
        }
        let (names, sums, warnings) = Default::default();
        Bill { period, by, names, sums, warnings }
    }

    /// Whether the sheet lies in the period. One that lies partly in it is warned of.
    pub(super) fn takes(&mut self, id: &SheetId) -> bool {
        let (Period { from, to }, first, last) = (self.period, first_day(id), id.0);
        let (from, to) = (from.unwrap_or(Date::MIN), to.unwrap_or(Date::MAX));
        let is_inside = from <= first && last <= to;
        if !is_inside && from <= last && first <= to {
            self.warnings.push(format!(
                "usage from {first} to {last} was counted without its days, and is left out; \
                 a period that covers them has it"
            ));
        }
        is_inside
    }

    /// `names` are the group, tenant, pool and model. `day` is empty if it is not known.
    fn add(&mut self, day: &str, names: [&str; 4], usage: Usage) {
        let mut key = [0; 6];
        for (place, &column) in key.iter_mut().zip(&self.by) {
            let name = match column {
                Column::Day => day,
                Column::Month => day.rsplit_once('-').map_or("", |(month, _)| month),
                _ => names[column as usize],
            };
            let (known, next) = (self.names.get(name).copied(), self.names.len() as u32);
            *place = known.unwrap_or_else(|| *self.names.entry(name.into()).or_insert(next));
        }
        self.sums.entry(key).or_default().add(usage);
    }

    pub(super) fn add_sheet(&mut self, sheet: &Sheet) -> anyhow::Result<()> {
        let last = sheet.id.0;
        let day = if first_day(&sheet.id) == last { last.to_string() } else { String::new() };
        for (names, usage) in
            sheet.read().with_context(|| format!("the usage of {last} is damaged"))?
        {
            self.add(&day, names.each_ref().map(String::as_str), usage);
        }
        ensure!(
            self.sums.len() <= MOST_ROWS,
            "that is more than {MOST_ROWS} rows; ask for a shorter period, or fewer columns"
        );
        Ok(())
    }

    fn rows(&self) -> impl Iterator<Item = Row<'_>> {
        let mut names: Vec<_> = self.names.iter().collect();
        names.sort_unstable();
        let mut ranks = vec![0; names.len().max(1)];
        names.iter().zip(0..).for_each(|((_, number), rank)| ranks[**number as usize] = rank);
        let ranked = self.sums.iter().map(|(key, sum)| (key.map(|it| ranks[it as usize]), sum));
        let mut rows: Vec<([u32; 6], _)> = ranked.collect();
        rows.sort_unstable_by_key(|row| row.0);
        rows.into_iter().map(move |(key, usage)| {
            let names = key.map(|rank| names.get(rank as usize).map_or("", |name| name.0));
            Row { by: &self.by, names, usage }
        })
    }

    pub fn to_csv(&self) -> anyhow::Result<Vec<u8>> {
        let mut csv = csv::Writer::from_writer(Vec::new());
        csv.serialize((&self.by, Usage::COLUMNS))?;
        for Row { by, names, usage } in self.rows() {
            let names: Vec<_> = names[..by.len()].iter().map(|name| csv_cell(name)).collect();
            csv.serialize((names, usage.cells()))?;
        }
        Ok(csv.into_inner()?)
    }

    pub fn to_json(&self) -> anyhow::Result<Vec<u8>> {
        #[derive(Serialize)]
        struct Whole<'a> {
            from: Option<Date>,
            to: Option<Date>,
            by: &'a [Column],
            warnings: &'a [String],
            rows: Vec<Row<'a>>,
        }
        let (Period { from, to }, rows) = (self.period, self.rows().collect());
        Ok(serde_json::to_vec(&Whole { from, to, by: &self.by, warnings: &self.warnings, rows })?)
    }
}

impl Serialize for Row<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        self.by.iter().zip(self.names).try_for_each(|(by, name)| map.serialize_entry(by, name))?;
        map.serialize_entry("gpu_seconds", &self.usage.gpu_seconds)?;
        map.serialize_entry("requests", &self.usage.requests)?;
        map.serialize_entry("request_bytes", &self.usage.request_bytes)?;
        map.serialize_entry("reply_bytes", &self.usage.reply_bytes)?;
        map.serialize_entry("wait_seconds", &self.usage.wait_seconds)?;
        map.end()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_are_summed_and_sorted_by_the_columns_asked_for() {
        let mut bill =
            Bill::new(Period::default(), &[Column::Month, Column::Tenant, Column::Month]);
        let usage = Usage { gpu_seconds: 0.5, requests: 2, ..Usage::default() };
        for (day, tenant) in
            [("2026-02-01", "b"), ("2026-01-31", "b"), ("2026-01-02", "b"), ("2026-01-09", "=a")]
        {
            bill.add(day, ["g", tenant, "p", day], usage);
        }
        let expected = "month,tenant,gpu_seconds,requests,request_bytes,reply_bytes,wait_seconds\n\
            2026-01,'=a,0.500000,2,0,0,0.000000\n\
            2026-01,b,1.000000,4,0,0,0.000000\n\
            2026-02,b,0.500000,2,0,0,0.000000\n";
        assert_eq!(String::from_utf8(bill.to_csv().unwrap()).unwrap(), expected);
        let json: serde_json::Value = serde_json::from_slice(&bill.to_json().unwrap()).unwrap();
        assert_eq!(
            (&json["rows"][0]["tenant"], &json["rows"][1]["requests"]),
            (&"=a".into(), &4.into())
        );
    }
}
