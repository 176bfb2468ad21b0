//! Protobuf's wire format, in the one form that every serializer writes.
//!
//! Fields are asked for in the order of their numbers. So one that is unknown, out of order or
//! repeated when it should be single is left over, and `Reader::end` refuses it.

/// The input may be valid or not. Python decides that.
pub struct Unusual;

pub type Usual<T> = Result<T, Unusual>;
pub type Entries<'a> = Vec<(&'a str, &'a str)>;

const VARINT: u32 = 0;
const DELIMITED: u32 = 2;
const FIXED32: u32 = 5;

pub fn require(condition: bool) -> Usual<()> {
    if condition { Ok(()) } else { Err(Unusual) }
}

pub fn text(bytes: &[u8]) -> Usual<&str> {
    std::str::from_utf8(bytes).map_err(|_| Unusual)
}

/// The bytes that are yet to be read.
#[derive(Clone, Copy)]
pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn take(&mut self, count: u64) -> Usual<&'a [u8]> {
        let count = usize::try_from(count).map_err(|_| Unusual)?;
        let (taken, rest) = self.0.split_at_checked(count).ok_or(Unusual)?;
        self.0 = rest;
        Ok(taken)
    }

    pub fn byte(&mut self) -> Usual<u8> {
        let (&first, rest) = self.0.split_first().ok_or(Unusual)?;
        self.0 = rest;
        Ok(first)
    }

    /// Only in its shortest form.
    #[inline]
    pub fn varint(&mut self) -> Usual<u64> {
        match self.0 {
            [..0x80, ..] => self.byte().map(u64::from),
            _ => self.long_varint(),
        }
    }

    fn long_varint(&mut self) -> Usual<u64> {
        let mut number = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.byte()?;
            number |= u64::from(byte & 0x7F) << shift;
            if byte < 0x80 {
                require((byte != 0 || shift == 0) && (shift < 63 || byte == 1))?;
                return Ok(number);
            }
        }
        Err(Unusual)
    }

    #[inline]
    pub fn delimited(&mut self) -> Usual<&'a [u8]> {
        let length = self.varint()?;
        self.take(length)
    }

    /// Passes the next tag, if it is this one. No field of the schema needs over two bytes.
    #[inline]
    fn is_at(&mut self, field: u32, kind: u32) -> bool {
        let rest = match field << 3 | kind {
            tag @ ..0x80 => self.0.strip_prefix(&[tag as u8]),
            tag => self.0.strip_prefix(&[tag as u8 | 0x80, (tag >> 7) as u8]),
        };
        rest.map(|rest| self.0 = rest).is_some()
    }

    pub fn is_before(mut self, field: u32) -> bool {
        self.varint().is_ok_and(|tag| tag >> 3 == u64::from(field))
    }

    #[inline]
    pub fn bytes(&mut self, field: u32) -> Usual<Option<&'a [u8]>> {
        let is_there = self.is_at(field, DELIMITED);
        is_there.then(|| self.delimited()).transpose()
    }

    /// Empty if it is absent.
    #[inline]
    pub fn text(&mut self, field: u32) -> Usual<&'a str> {
        self.bytes(field)?.map_or(Ok(""), text)
    }

    #[inline]
    pub fn int32(&mut self, field: u32) -> Usual<Option<i32>> {
        if !self.is_at(field, VARINT) {
            return Ok(None);
        }
        let number = i32::try_from(self.varint()? as i64);
        number.map(Some).map_err(|_| Unusual)
    }

    /// The whole field, with its tag. Empty if it is absent.
    pub fn float(&mut self, field: u32) -> Usual<&'a [u8]> {
        let start = *self;
        if self.is_at(field, FIXED32) {
            self.take(4)?;
        }
        Ok(self.since(start))
    }

    /// In the order given, and with any repeated keys.
    #[inline]
    pub fn entries(&mut self, field: u32, entries: &mut Entries<'a>) -> Usual<()> {
        entries.clear();
        while let Some(entry) = self.bytes(field)? {
            let mut entry = Reader(entry);
            entries.push((entry.text(1)?, entry.text(2)?));
            entry.end()?;
        }
        Ok(())
    }

    pub fn since(self, start: Self) -> &'a [u8] {
        &start.0[..start.0.len() - self.0.len()]
    }

    pub fn end(self) -> Usual<()> {
        require(self.0.is_empty())
    }
}

/// The qualifiers and values of a `PackedValues`.
pub fn pairs(packed: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    let mut rest = Reader(packed);
    std::iter::from_fn(move || Some((rest.delimited().ok()?, rest.delimited().ok()?)))
}

#[inline]
pub fn put_varint(out: &mut Vec<u8>, mut number: u64) {
    while number > 0x7F {
        out.push(number as u8 | 0x80);
        number >>= 7;
    }
    out.push(number as u8);
}

#[inline]
pub fn put_bytes(out: &mut Vec<u8>, field: u32, content: &[u8]) {
    put_varint(out, (field << 3 | DELIMITED).into());
    put_varint(out, content.len() as u64);
    out.extend_from_slice(content);
}

pub fn put_int32(out: &mut Vec<u8>, field: u32, number: i32) {
    put_varint(out, (field << 3 | VARINT).into());
    put_varint(out, i64::from(number) as u64);
}

pub fn put_float(out: &mut Vec<u8>, field: u32, number: f32) {
    put_varint(out, (field << 3 | FIXED32).into());
    out.extend(number.to_le_bytes());
}

/// An empty text is left out.
pub fn put_text(out: &mut Vec<u8>, field: u32, content: &str) {
    if !content.is_empty() {
        put_bytes(out, field, content.as_bytes());
    }
}

pub fn put_entry(out: &mut Vec<u8>, field: u32, (key, value): (&str, &str)) {
    let size = |text: &str| 2 + (text.len() | 1).ilog2() as usize / 7 + text.len();
    put_varint(out, (field << 3 | DELIMITED).into());
    put_varint(out, (size(key) + size(value)) as u64);
    put_bytes(out, 1, key.as_bytes());
    put_bytes(out, 2, value.as_bytes());
}
