//! Accumulo's mutations, scan results and blocks of files, as in `encoding.py` and `rfile.py`.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList};

use crate::wire::{Reader, Unusual, Usual, pairs, put_varint, require};
use crate::{Bytes, Cell, Object, Outcome, TupleClass, usual};

const USUAL_GROUP_BYTES: usize = 2048;

/// The data of a TMutation. Values that would have to travel beside it are `Unusual`.
pub struct Columns {
    data: Vec<u8>,
    count: u64,
    large_value: usize,
}

impl Columns {
    pub fn new(large_value: usize) -> Self {
        Self { data: Vec::with_capacity(256), count: 0, large_value }
    }

    pub fn add_cells(&mut self, cells: &Object, deleted: bool) -> Usual<()> {
        for (_, family, qualifier, visibility, timestamp, value) in usual::<Vec<Cell>>(cells)? {
            let key = [&family, &qualifier, &visibility].map(|part| part.as_bytes());
            self.add(key, timestamp, (!deleted).then(|| value.as_bytes()))?;
        }
        Ok(())
    }

    pub fn add_groups(&mut self, groups: &Object) -> Outcome<()> {
        let groups: Vec<(Object, Bytes, Bytes, i64, Object)> = usual(groups)?;
        self.data.reserve(groups.len() * USUAL_GROUP_BYTES);
        for (_, family, visibility, timestamp, values) in groups {
            let (family, visibility) = (family.as_bytes(), visibility.as_bytes());
            let mut add = |qualifier: &[u8], value: &[u8]| {
                self.add([family, qualifier, visibility], timestamp, Some(value))
            };
            if let Ok(values) = values.cast::<PyDict>() {
                for (qualifier, value) in values {
                    add(usual(&qualifier)?, usual(&value)?)?;
                }
                continue;
            }
            let packed = values.getattr(intern!(values.py(), "packed"))?;
            pairs(usual(&packed)?).try_for_each(|(qualifier, value)| add(qualifier, value))?;
        }
        Ok(())
    }

    /// No value means a delete marker.
    fn add(&mut self, key: [&[u8]; 3], timestamp: i64, value: Option<&[u8]>) -> Usual<()> {
        let (out, content) = (&mut self.data, value.unwrap_or(b""));
        require(content.len() < self.large_value)?;
        for part in key {
            put_vlong(out, part.len() as i64);
            out.extend_from_slice(part);
        }
        out.push(1);
        put_vlong(out, timestamp);
        out.push(value.is_none().into());
        put_vlong(out, content.len() as i64);
        out.extend_from_slice(content);
        self.count += 1;
        Ok(())
    }

    pub fn put_mutation(&self, out: &mut Vec<u8>, row: &[u8]) {
        out.reserve(row.len() + self.data.len() + 32);
        put_next_binary(out, row);
        put_next_binary(out, &self.data);
        out.push(0x25);
        put_varint(out, self.count << 1);
        out.push(0);
    }
}

/// The list of TCondition, as the first field of a TConditionalMutation.
pub fn put_conditions(out: &mut Vec<u8>, absent: &[Cell], present: &[Cell]) {
    match (absent.len() + present.len()) as u64 {
        count @ ..15 => out.extend([0x19, (count as u8) << 4 | 0x0C]),
        count => {
            out.extend([0x19, 0xFC]);
            put_varint(out, count);
        }
    }
    for (place, cell) in absent.iter().chain(present).enumerate() {
        for part in [&cell.1, &cell.2, &cell.3] {
            put_next_binary(out, part.as_bytes());
        }
        out.extend_from_slice(b"\x16\x00\x12");
        if place < absent.len() {
            out.extend_from_slice(b"\x28\x01\x00\x00");
        } else {
            put_next_binary(out, cell.5.as_bytes());
            out.extend_from_slice(b"\x18\x01\x00\x00");
        }
    }
}

fn put_next_binary(out: &mut Vec<u8>, content: &[u8]) {
    out.push(0x18);
    put_varint(out, content.len() as u64);
    out.extend_from_slice(content);
}

/// Hadoop's variable-length integer.
#[inline]
fn put_vlong(out: &mut Vec<u8>, number: i64) {
    if (-112..=127).contains(&number) {
        return out.push(number as u8);
    }
    let (marker, magnitude) = if number > 0 { (-112, number) } else { (-120, !number) };
    let skipped = magnitude.leading_zeros() as usize / 8;
    out.push((marker - 8 + skipped as i32) as u8);
    out.extend_from_slice(&magnitude.to_be_bytes()[skipped..]);
}

fn read_vlong(data: &mut Reader) -> Usual<i64> {
    let (size, is_negative) = match data.byte()? as i8 {
        small @ -112.. => return Ok(small.into()),
        marker @ -120.. => (-112 - marker, false),
        marker => (-120 - marker, true),
    };
    let bytes = data.take(size as u64)?.iter();
    let magnitude = bytes.fold(0, |number, &byte| number << 8 | i64::from(byte));
    require(magnitude >= 0)?;
    Ok(if is_negative { !magnitude } else { magnitude })
}

/// A block of an RFile. A cell's flags say which parts of its key repeat those of the key before.
pub fn read_block<'py>(
    py: Python<'py>,
    mut data: Reader,
    class: &TupleClass,
) -> Outcome<Bound<'py, PyList>> {
    const SAME_TIMESTAMP: u8 = 16;
    let cells = PyList::empty(py);
    let mut key: [Bytes; 4] = std::array::from_fn(|_| PyBytes::new(py, b""));
    let Ok(mut timestamp) = 0i64.into_pyobject(py);
    while let Ok(flags) = data.byte() {
        require(flags == 0 || (flags < 2 * SAME_TIMESTAMP && !cells.is_empty()))?;
        for (place, part) in key.iter_mut().enumerate() {
            if flags & 1 << place == 0 {
                let size = u64::try_from(read_vlong(&mut data)?).map_err(|_| Unusual)?;
                *part = PyBytes::new(py, data.take(size)?);
            }
        }
        if flags & SAME_TIMESTAMP == 0 {
            let Ok(number) = read_vlong(&mut data)?.into_pyobject(py);
            timestamp = number;
        }
        let size = data.take(4)?.try_into().map(i32::from_be_bytes).map_err(|_| Unusual)?;
        let value = data.take(u64::try_from(size).map_err(|_| Unusual)?)?;
        let [row, family, qualifier, visibility] = &key;
        cells.append(class.make(py, (row, family, qualifier, visibility, &timestamp, value))?)?;
    }
    Ok(cells)
}

/// A list of TKeyValue. A part that a key leaves out repeats that of the key before.
pub fn read_cells<'py>(
    py: Python<'py>,
    data: &mut Reader,
    class: &TupleClass,
) -> Outcome<Bound<'py, PyList>> {
    let count = match data.byte()? {
        0xFC => data.varint()?,
        header if header & 0x0F == 0x0C => (header >> 4).into(),
        _ => return Err(Unusual.into()),
    };
    let cells = PyList::empty(py);
    let mut key: [Bytes; 4] = std::array::from_fn(|_| PyBytes::new(py, b""));
    let (mut zigzag, Ok(mut timestamp)) = (0, 0i64.into_pyobject(py));
    for _ in 0..count {
        require(data.byte()? == 0x1C)?;
        let mut field = 0;
        loop {
            let header = data.byte()?;
            require(header >> 4 != 0)?;
            field += usize::from(header >> 4);
            match (field, header & 0x0F) {
                (1..=4, 0x08) => key[field - 1] = PyBytes::new(py, data.delimited()?),
                (5, 0x06) => break,
                _ => return Err(Unusual.into()),
            }
        }
        // Neighbours mostly share it, and then share one object too.
        if std::mem::replace(&mut zigzag, data.varint()?) != zigzag {
            let Ok(number) = ((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64)).into_pyobject(py);
            timestamp = number;
        }
        require(data.take(2)? == b"\x00\x18")?;
        let value = data.delimited()?;
        require(data.byte()? == 0)?;
        let [row, family, qualifier, visibility] = &key;
        cells.append(class.make(py, (row, family, qualifier, visibility, &timestamp, value))?)?;
    }
    Ok(cells)
}
