use super::{MAX_TEXT, RequestHead, ScanError, SequenceId, Shape, cursor::Cursor};
use crate::Rope;

/// How deep protobuf libraries follow the groups of unknown fields.
const MAX_GROUP_DEPTH: usize = 100;

/// Scans a `ModelInferRequest`. As in any protobuf parser, the last value of a field or
/// map key wins, so the scan always runs to the end.
pub fn scan_protobuf(message: &Rope) -> Result<RequestHead, ScanError> {
    let mut head = RequestHead::default();
    each_field(Cursor::new(message, message.len()), |number, value| {
        match number {
            1 => head.model = text(value.bytes()?)?,
            2 => head.version = text(value.bytes()?)?,
            3 => head.id = text(value.bytes()?)?,
            4 => request_parameter(value.bytes()?, &mut head)?,
            5 => input(value.bytes()?, &mut head)?,
            6 => output(value.bytes()?, &mut head)?,
            _ => {}
        }
        Ok(())
    })?;
    Ok(head)
}

enum Value<'a> {
    Varint(u64),
    Bytes(Cursor<'a>),
    Other,
}

/// A field's value, and where it starts.
struct Field<'a>(Value<'a>, usize);

impl<'a> Field<'a> {
    fn bytes(self) -> Result<Cursor<'a>, ScanError> {
        match self.0 {
            Value::Bytes(bytes) => Ok(bytes),
            _ => Err(self.mistyped()),
        }
    }

    fn varint(self) -> Result<u64, ScanError> {
        match self.0 {
            Value::Varint(number) => Ok(number),
            _ => Err(self.mistyped()),
        }
    }

    // Parsers disagree on such fields, so routing on one could differ from the server's reading.
    fn mistyped(&self) -> ScanError {
        ScanError::Malformed { what: "a field has the wrong wire type", at: self.1 }
    }
}

fn each_field<'a>(
    mut cursor: Cursor<'a>,
    mut visit: impl FnMut(u32, Field<'a>) -> Result<(), ScanError>,
) -> Result<(), ScanError> {
    let mut open_groups = Vec::new();
    while cursor.remaining() > 0 {
        let at = cursor.at();
        let key = u32::try_from(varint(&mut cursor)?).unwrap_or(0);
        let number = key >> 3;
        let value = match key & 7 {
            _ if number == 0 => return Err(cursor.malformed("a field number is out of range")),
            0 => Value::Varint(varint(&mut cursor)?),
            1 => cursor.take(8).map(|_| Value::Other)?,
            2 => Value::Bytes(varint(&mut cursor).and_then(|len| cursor.take(len))?),
            3 if open_groups.len() == MAX_GROUP_DEPTH => {
                return Err(ScanError::TooDeep(MAX_GROUP_DEPTH));
            }
            3 => {
                open_groups.push(number);
                continue;
            }
            4 if open_groups.pop() == Some(number) => Value::Other,
            5 => cursor.take(4).map(|_| Value::Other)?,
            _ => return Err(cursor.malformed("a field has an invalid wire type")),
        };
        if open_groups.is_empty() {
            visit(number, Field(value, at))?;
        }
    }
    if open_groups.is_empty() { Ok(()) } else { Err(cursor.malformed("a group is not closed")) }
}

fn varint(cursor: &mut Cursor) -> Result<u64, ScanError> {
    let mut number = 0;
    for shift in (0..64).step_by(7) {
        let byte = cursor.byte()?;
        number |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 && (shift < 63 || byte < 2) {
            return Ok(number);
        }
    }
    Err(cursor.malformed("a number is longer than 64 bits"))
}

fn text(cursor: Cursor) -> Result<String, ScanError> {
    if cursor.remaining() > MAX_TEXT {
        return Err(ScanError::TextTooLong);
    }
    let invalid = cursor.malformed("a string is not UTF-8");
    String::from_utf8(cursor.into_vec()).map_err(|_| invalid)
}

enum Parameter<'a> {
    Bool(bool),
    Int(i64),
    Text(Cursor<'a>),
    Unsigned(u64),
    Other,
}

fn parameter(entry: Cursor) -> Result<(String, Parameter), ScanError> {
    let (mut key, mut parameter) = (String::new(), Parameter::Other);
    each_field(entry, |number, value| match number {
        1 => text(value.bytes()?).map(|text| key = text),
        2 => each_field(value.bytes()?, |number, value| {
            parameter = match number {
                1 => Parameter::Bool(value.varint()? != 0),
                2 => Parameter::Int(value.varint()? as i64),
                3 => Parameter::Text(value.bytes()?),
                4 => Parameter::Other,
                5 => Parameter::Unsigned(value.varint()?),
                _ => return Ok(()),
            };
            Ok(())
        }),
        _ => Ok(()),
    })?;
    Ok((key, parameter))
}

fn request_parameter(entry: Cursor, head: &mut RequestHead) -> Result<(), ScanError> {
    let (key, value) = parameter(entry)?;
    match (key.as_str(), value) {
        ("sequence_id", Parameter::Int(id)) => {
            head.sequence_id = SequenceId::Number(id as u64).if_set()
        }
        ("sequence_id", Parameter::Text(id)) => {
            head.sequence_id = SequenceId::Text(text(id)?).if_set()
        }
        ("sequence_id", _) => head.sequence_id = None,
        ("sequence_start", value) => head.sequence_start = matches!(value, Parameter::Bool(true)),
        ("sequence_end", value) => head.sequence_end = matches!(value, Parameter::Bool(true)),
        ("priority", Parameter::Int(priority)) => head.priority = priority.max(0) as u64,
        ("priority", Parameter::Unsigned(priority)) => head.priority = priority,
        ("priority", _) => head.priority = 0,
        ("timeout", Parameter::Int(micros)) => head.timeout = micros.max(0) as u64,
        ("timeout", _) => head.timeout = 0,
        _ => {}
    }
    Ok(())
}

fn tensor_parameter(entry: Cursor, head: &mut RequestHead) -> Result<(), ScanError> {
    head.uses_shared_memory |= parameter(entry)?.0 == "shared_memory_region";
    Ok(())
}

fn input(tensor: Cursor, head: &mut RequestHead) -> Result<(), ScanError> {
    let mut shape = Shape::SCALAR;
    let mut push = |dim: u64| shape.push((dim as i64).max(0) as u64);
    each_field(tensor, |number, value| match (number, value) {
        (3, Field(Value::Bytes(mut packed), _)) => {
            while packed.remaining() > 0 {
                push(varint(&mut packed)?);
            }
            Ok(())
        }
        (3, value) => value.varint().map(&mut push),
        (4, value) => tensor_parameter(value.bytes()?, head),
        _ => Ok(()),
    })?;
    shape.add_to(head);
    Ok(())
}

fn output(tensor: Cursor, head: &mut RequestHead) -> Result<(), ScanError> {
    each_field(tensor, |number, value| match number {
        2 => tensor_parameter(value.bytes()?, head),
        _ => Ok(()),
    })
}
