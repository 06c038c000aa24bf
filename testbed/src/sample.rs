//! One measurement, as the line of JSON that the benchmarks read.

use serde_json::{Value, json};

pub fn print(case: &str, subject: &str, values: Value) {
    println!("{}", json!({ "case": case, "subject": subject, "values": values }));
}
