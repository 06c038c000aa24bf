use super::{MAX_TEXT, RequestHead, ScanError, SequenceId, Shape, cursor::Cursor};
use crate::Rope;

/// Scans the JSON in the first `len` bytes of an HTTP body.
///
/// It accepts at least what Triton's parser does, `NaN` and `Infinity` included, and as
/// there the first of two equal keys wins. Values that it skips are not validated.
pub fn scan_json(body: &Rope, len: usize, max_depth: usize) -> Result<RequestHead, ScanError> {
    let mut reader = Reader { cursor: Cursor::new(body, len), depth: 0, max_depth };
    let mut head = RequestHead::default();
    reader.object(&["id", "parameters", "inputs", "outputs"], |reader, key| match key {
        "id" => reader.text().map(|id| head.id = id.unwrap_or_default()),
        "parameters" => parameters(reader, &mut head),
        _ => reader.array(|reader| tensor(reader, &mut head, key == "inputs")),
    })?;
    Ok(head)
}

fn parameters(reader: &mut Reader, head: &mut RequestHead) -> Result<(), ScanError> {
    let keys = ["sequence_id", "sequence_start", "sequence_end", "priority", "timeout"];
    reader.object(&keys, |reader, key| {
        if key == "sequence_id" {
            let (is_text, start) = (reader.next() == Some(b'"'), reader.cursor.at());
            let id = match is_text {
                true => reader.text()?.map(SequenceId::Text),
                false => reader.word()?.parse().ok().map(SequenceId::Number),
            };
            head.sequence_id = id.and_then(SequenceId::if_set);
            head.sequence_id_at = head.sequence_id.is_some().then(|| start..reader.cursor.at());
            return Ok(());
        }
        let word = reader.word()?;
        let number = word.parse().unwrap_or(0);
        match key {
            "sequence_start" => head.sequence_start = word == "true",
            "sequence_end" => head.sequence_end = word == "true",
            "priority" => head.priority = number,
            _ => {
                let end = reader.cursor.at();
                head.timeout = number;
                head.timeout_at = (number > 0).then(|| end - word.len()..end);
            }
        }
        Ok(())
    })
}

fn tensor(reader: &mut Reader, head: &mut RequestHead, is_input: bool) -> Result<(), ScanError> {
    let mut shape = Shape::SCALAR;
    reader.object(&["shape", "parameters"], |reader, key| match key {
        "shape" => {
            reader.array(|reader| reader.word().map(|dim| shape.push(dim.parse().unwrap_or(0))))
        }
        _ => reader.object(&["shared_memory_region"], |reader, _| {
            head.uses_shared_memory = true;
            reader.skip()
        }),
    })?;
    if is_input {
        shape.add_to(head);
    }
    Ok(())
}

/// Each reading method passes exactly one value, and skips it if it is of another type.
struct Reader<'a> {
    cursor: Cursor<'a>,
    depth: usize,
    max_depth: usize,
}

impl<'a> Reader<'a> {
    /// Passes bytes up to the first that `stop` accepts, and returns that one unread.
    fn seek(&mut self, stop: impl Fn(u8) -> bool) -> Option<u8> {
        while let run @ [_, ..] = self.cursor.run() {
            let found = run.iter().position(|&byte| stop(byte));
            self.cursor.consume(found.unwrap_or(run.len()));
            if let Some(index) = found {
                return Some(run[index]);
            }
        }
        None
    }

    fn next(&mut self) -> Option<u8> {
        self.seek(|byte| !byte.is_ascii_whitespace())
    }

    fn eat(&mut self, byte: u8) -> bool {
        let found = self.next() == Some(byte);
        self.cursor.consume(found.into());
        found
    }

    fn enter(&mut self) -> Result<(), ScanError> {
        self.depth += 1;
        if self.depth > self.max_depth { Err(ScanError::TooDeep(self.max_depth)) } else { Ok(()) }
    }

    fn list(
        &mut self,
        [open, close]: [u8; 2],
        mut item: impl FnMut(&mut Self) -> Result<(), ScanError>,
    ) -> Result<(), ScanError> {
        if !self.eat(open) {
            return self.skip();
        }
        self.enter()?;
        while !self.eat(close) {
            item(self)?;
            if !self.eat(b',') && self.next() != Some(close) {
                return Err(self.cursor.malformed("a comma or closing bracket is missing"));
            }
        }
        self.depth -= 1;
        Ok(())
    }

    fn array(
        &mut self,
        item: impl FnMut(&mut Self) -> Result<(), ScanError>,
    ) -> Result<(), ScanError> {
        self.list(*b"[]", item)
    }

    /// Visits the first member under each of `keys`.
    fn object(
        &mut self,
        keys: &[&'static str],
        mut visit: impl FnMut(&mut Self, &'static str) -> Result<(), ScanError>,
    ) -> Result<(), ScanError> {
        let mut seen = 0u32;
        self.list(*b"{}", |reader| {
            let key = reader.text()?;
            if !reader.eat(b':') {
                return Err(reader.cursor.malformed("a colon is missing"));
            }
            match keys.iter().position(|known| Some(*known) == key.as_deref()) {
                Some(index) if seen & (1 << index) == 0 => {
                    seen |= 1 << index;
                    visit(reader, keys[index])
                }
                _ => reader.skip(),
            }
        })
    }

    /// Skips a value, and returns a cursor over it.
    fn token(&mut self) -> Result<Cursor<'a>, ScanError> {
        self.next();
        let mut start = self.cursor.clone();
        self.skip()?;
        start.take((self.cursor.at() - start.at()) as u64)
    }

    fn text(&mut self) -> Result<Option<String>, ScanError> {
        let mut token = self.token()?;
        if token.peek() != Some(b'"') {
            return Ok(None);
        }
        if token.remaining() > MAX_TEXT {
            return Err(ScanError::TextTooLong);
        }
        let quoted = token.into_vec();
        let quoted = String::from_utf8_lossy(&quoted);
        Ok(Some(serde_json::from_str(&quoted).unwrap_or_else(|_| quoted.into())))
    }

    /// A number or keyword as it is spelt. Empty if the value is too long for one.
    fn word(&mut self) -> Result<String, ScanError> {
        let token = self.token()?;
        let bytes = if token.remaining() <= 20 { token.into_vec() } else { Vec::new() };
        Ok(String::from_utf8(bytes).unwrap_or_default())
    }

    fn skip(&mut self) -> Result<(), ScanError> {
        match self.next() {
            Some(b'"' | b'[' | b'{') => self.skip_nested(),
            Some(b',' | b':' | b']' | b'}') | None => {
                Err(self.cursor.malformed("a value is missing"))
            }
            Some(_) => {
                self.seek(|byte| byte.is_ascii_whitespace() || b",:]}".contains(&byte));
                Ok(())
            }
        }
    }

    /// Only brackets and quotes matter here, which makes tensors in JSON quick to pass.
    fn skip_nested(&mut self) -> Result<(), ScanError> {
        let floor = self.depth;
        loop {
            self.seek(|byte| matches!(byte, b'"' | b'[' | b']' | b'{' | b'}'));
            match self.cursor.byte()? {
                b'"' => self.skip_rest_of_string()?,
                b'[' | b'{' => self.enter()?,
                _ => self.depth -= 1,
            }
            if self.depth == floor {
                return Ok(());
            }
        }
    }

    fn skip_rest_of_string(&mut self) -> Result<(), ScanError> {
        loop {
            self.seek(|byte| byte == b'"' || byte == b'\\');
            if self.cursor.byte()? == b'"' {
                return Ok(());
            }
            self.cursor.byte()?;
        }
    }
}
