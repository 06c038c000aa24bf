//! The headers with which a gateway says where a call has been, and whose it is.

use http::{HeaderMap, HeaderName, HeaderValue};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};
use tidegate_protos::grpc;

use super::{ENCODING, GatewayId, MOST_HOPS};

const VIA: HeaderName = HeaderName::from_static("tidegate-via");
const PASS: HeaderName = HeaderName::from_static("tidegate-pass");
const CALLER: HeaderName = HeaderName::from_static("tidegate-caller");
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'%');
/// Names become metric labels. A template's subject can take half of this.
const LONGEST_NAME: usize = 1024;

/// What a call's headers claim.
#[derive(Debug, Default, PartialEq)]
pub struct Papers {
    pub via: Via,
    pub pass: Option<u64>,
    pub passport: Option<Passport>,
    /// It names a link's encoding, and so wants its replies in that too.
    pub compresses: bool,
}

/// The gateways that a call has passed. Anybody is believed, since it only narrows where a call goes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Via(pub Vec<GatewayId>);

/// Who a relay's caller is.
#[derive(Clone, Debug, PartialEq)]
pub struct Passport {
    /// Its tenant there. Empty if the relay has none.
    pub name: String,
    /// These stand for its address and its connection.
    pub source: u64,
    pub job: u64,
}

fn number(text: &str) -> Option<u64> {
    u64::from_str_radix(text, 16).ok()
}

fn value(text: String) -> HeaderValue {
    text.try_into().expect("it is printable ASCII")
}

impl Papers {
    /// Takes them out of the headers, which may then go on to a server.
    pub fn take(headers: &mut HeaderMap) -> Option<Papers> {
        headers.keys().find(|name| [VIA, PASS, CALLER].contains(name))?;
        let [via, pass, caller] = [VIA, PASS, CALLER].map(|name| headers.remove(name));
        let [via, pass, caller] = [&via, &pass, &caller]
            .map(|it| it.as_ref().and_then(|it| it.to_str().ok()).unwrap_or(""));
        Some(Papers {
            via: Via(via.split(' ').filter_map(number).take(MOST_HOPS).collect()),
            pass: number(pass),
            passport: Passport::parse(caller),
            compresses: headers.get(grpc::ENCODING) == Some(&ENCODING),
        })
    }

    /// Adds the gateway that sends the call, and its pass.
    pub fn stamp(headers: &mut HeaderMap, own: GatewayId, pass: Option<u64>) {
        let before = headers.get(VIA).and_then(|via| via.to_str().ok()).unwrap_or("");
        headers.insert(VIA, value(format!("{before} {own:x}").trim_start().into()));
        match pass {
            Some(pass) => headers.insert(PASS, value(format!("{pass:x}"))),
            None => headers.remove(CALLER),
        };
    }
}

impl Via {
    pub fn add_to(&self, headers: &mut HeaderMap) {
        let ids = self.0.iter().map(|id| format!("{id:x}")).reduce(|a, b| a + " " + &b);
        headers.extend(ids.map(|ids| (VIA, value(ids))));
    }

    pub fn has(&self, gateway: GatewayId) -> bool {
        self.0.contains(&gateway)
    }

    pub fn avoids(&self, path: &[GatewayId]) -> bool {
        !path.iter().any(|&gateway| self.has(gateway))
    }
}

impl Passport {
    fn parse(text: &str) -> Option<Passport> {
        let mut words = text.split(' ');
        let (source, job) = (number(words.next()?)?, number(words.next()?)?);
        let name = percent_decode_str(words.next().unwrap_or("")).decode_utf8().ok()?;
        let is_plain = name.len() <= LONGEST_NAME && !name.contains(char::is_control);
        is_plain.then(|| Passport { name: name.into(), source, job })
    }

    pub fn add_to(&self, headers: &mut HeaderMap) {
        let (Passport { source, job, .. }, name) = (self, utf8_percent_encode(&self.name, ESCAPED));
        headers.insert(CALLER, value(format!("{source:x} {job:x} {name}").trim_end().into()));
    }
}

#[cfg(feature = "fuzzing")]
pub fn fuzz(data: &[u8]) {
    let Ok(text) = HeaderValue::from_bytes(data) else { return };
    let mut headers = HeaderMap::from_iter([VIA, PASS, CALLER].map(|name| (name, text.clone())));
    let papers = Papers::take(&mut headers).expect("they are there");
    papers.via.add_to(&mut headers);
    papers.passport.iter().for_each(|passport| passport.add_to(&mut headers));
    let again = Papers::take(&mut headers).unwrap_or_default();
    assert_eq!((again.via, again.passport), (papers.via, papers.passport));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn papers_arrive_as_they_were_sent_and_go_no_further() {
        for name in ["", "cms", "users:/DC=org/CN=Zoë 100%"] {
            let (mut headers, passport) =
                (HeaderMap::new(), Passport { name: name.into(), source: 7, job: 8 });
            Via(vec![1, 2]).add_to(&mut headers);
            passport.add_to(&mut headers);
            Papers::stamp(&mut headers, 3, Some(9));
            let (via, passport) = (Via(vec![1, 2, 3]), Some(passport));
            let expected = Papers { via, pass: Some(9), passport, compresses: false };
            assert_eq!((Papers::take(&mut headers), headers.len()), (Some(expected), 0));
        }
    }

    #[test]
    fn a_name_that_could_break_a_log_line_is_no_passport() {
        for text in ["1 2 a%0Ab", "1 2 %FF", "1", "x y z", &format!("1 2 {}", "a".repeat(2000))] {
            assert_eq!(Passport::parse(text), None, "{text}");
        }
    }
}
