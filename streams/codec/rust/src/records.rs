//! Makes the objects of `model/record.py` from serialized annotations and messages.

use std::collections::HashMap;
use std::sync::Mutex;

use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::annotation::{Annotation, METADATA, MapOrder, SegmentWriter, key_part};
use crate::wire::{Reader, Unusual, Usual, put_varint, require, text};
use crate::{Object, Outcome, TupleClass, or_none};

type Marked<'py> = (Object<'py>, [u8; 16]);

/// `codec/records.py` says what each of these is.
#[derive(FromPyObject)]
pub struct Rules {
    most_bytes: usize,
    most_entries: usize,
    most_id_bytes: usize,
    most_repeated_bytes: usize,
    prefix_last: bool,
    visibility_key: String,
    date_key: String,
    link_keys: Vec<String>,
    visibility: Rule,
    timestamp: Rule,
    source_cell: Rule,
    shared_text: Rule,
    shared_bytes: Rule,
    record: Py<PyAny>,
    packed_values: Py<PyAny>,
    identity: TupleClass,
    cell: TupleClass,
    cell_group: TupleClass,
}

#[pyclass(frozen)]
pub struct Preparer {
    rules: Rules,
    keep_ids: bool,
}

#[pymethods]
impl Preparer {
    #[new]
    fn new(rules: Rules, keep_ids: bool) -> Self {
        Self { rules, keep_ids }
    }

    fn record<'py>(&self, data: &Bound<'py, PyBytes>) -> PyResult<Option<Object<'py>>> {
        or_none(self.prepare(data.py(), data.as_bytes()).map(|made| made.0))
    }

    fn marked<'py>(
        &self,
        body: &Bound<'py, PyBytes>,
        tags: &[u8],
    ) -> PyResult<Option<Vec<Marked<'py>>>> {
        let Ok(message) = Message::read(body.as_bytes(), usize::MAX) else {
            return Ok(None);
        };
        let mut tagged = blake2b_simd::Params::new().hash_length(16).to_state();
        tagged.update(tags);
        let each = message.annotations.iter().map(|given| {
            let (record, data) = self.prepare(body.py(), given)?;
            let mark = tagged.clone().update(&data).finalize();
            Ok((record, std::array::from_fn(|at| mark.as_bytes()[at])))
        });
        or_none(each.collect())
    }
}

impl Preparer {
    fn prepare<'py>(&self, py: Python<'py>, given: &[u8]) -> Outcome<(Object<'py>, Vec<u8>)> {
        let rules = &self.rules;
        let order = MapOrder { prefix_last: rules.prefix_last };
        require(given.len() <= rules.most_bytes)?;
        let mut own = Annotation::read(given)?;
        for part in [own.shard, own.data_type, own.uid, own.document_id, own.kind] {
            key_part(part)?;
        }
        require(own.metadata.len() <= rules.most_entries && !own.segments.is_empty())?;
        for (key, value) in &own.metadata {
            require(!(value.is_empty() || key.contains('\0') || value.contains('\0')))?;
        }
        order.sort(&mut own.metadata)?;

        let mut writer = SegmentWriter::new(self.keep_ids, order, given.len());
        let segments = own.segments.iter().map(|segment| writer.add(segment));
        let segments = segments.collect::<Usual<Vec<_>>>()?;
        let computed;
        own.id = if self.keep_ids && !own.id.is_empty() {
            key_part(own.id)?
        } else {
            computed = own.computed_id(&segments);
            text(&computed)?
        };
        let part = |range: &std::ops::Range<usize>| &writer.out[range.clone()];
        let by_hash: Vec<_> = segments.iter().map(|s| (part(&s.hash), part(&s.whole))).collect();
        let mut sorted = by_hash.clone();
        sorted.sort_unstable_by_key(|segment| segment.0);
        require(sorted.windows(2).all(|pair| pair[0].0 != pair[1].0))?;
        let in_order = if self.keep_ids { &by_hash } else { &sorted };
        own.segments = in_order.iter().map(|segment| segment.1).collect();

        let label = own.entry(&rules.visibility_key)?;
        let visibility = rules.visibility.ask(py, label)?;
        let timestamp = rules.timestamp.ask(py, own.entry(&rules.date_key)?)?;
        let source_cell = own.source.map(|data| rules.source_cell.ask(py, data)).transpose()?;
        let source = source_cell.as_ref().map(row_and_value).transpose()?;
        own.source = source.as_ref().map(|(_, value)| value.as_bytes());
        let source_hash = match own.source_hash {
            "" => source.as_ref().ok_or(Unusual)?.0.as_bytes(),
            named => key_part(named)?.as_bytes(),
        };

        let data = own.serialized(given.len() + 256);
        let shared = |text: &str| rules.shared_text.ask(py, text);
        let identity =
            (shared(own.shard)?, shared(own.data_type)?, own.uid, shared(own.kind)?, own.id);
        let family = [own.data_type, own.uid, own.kind].join("\0");
        let key_bytes = own.shard.len() + family.len() - 2 + own.id.len() + label.len();
        let repeated = key_bytes.saturating_mul(segments.len() + own.metadata.len());
        require(data.len() <= rules.most_bytes && own.id.len() <= rules.most_id_bytes)?;
        require(repeated <= rules.most_repeated_bytes)?;

        let mut packed = Vec::with_capacity(data.len() + 256);
        let mut add = |parts: &[&[u8]], value: &[u8]| {
            let size = own.id.len() + parts.iter().map(|part| 1 + part.len()).sum::<usize>();
            put_varint(&mut packed, size as u64);
            packed.extend_from_slice(own.id.as_bytes());
            for part in parts {
                packed.push(0);
                packed.extend_from_slice(part);
            }
            put_varint(&mut packed, value.len() as u64);
            packed.extend_from_slice(value);
        };
        add(&[b"md", rules.visibility_key.as_bytes(), label.as_bytes()], b"");
        add(&[b"source", source_hash], b"");
        add(&[b"doc", own.document_id.as_bytes()], b"");
        for (key, value) in own.metadata.iter().filter(|entry| entry.0 != rules.visibility_key) {
            add(&[b"md", key.as_bytes(), value.as_bytes()], b"");
        }
        for (hash, segment) in by_hash {
            add(&[b"seg", hash], segment);
        }
        let (first, empty) = (Reader(&packed).delimited()?, PyBytes::new(py, b""));
        let values = rules.packed_values.bind(py).call1((&packed,))?;
        let row = rules.shared_bytes.ask(py, own.shard.as_bytes())?;
        let family = PyBytes::new(py, family.as_bytes());
        let record = rules.record.bind(py).call1((
            rules.identity.make(py, identity)?,
            own.document_id,
            rules.cell_group.make(py, (&row, &family, &visibility, &timestamp, values))?,
            rules.cell.make(py, (&row, &family, first, &visibility, &timestamp, empty))?,
            &source_cell,
            &data,
            repeated,
            own.metadata.iter().any(|entry| rules.link_keys.iter().any(|key| key == entry.0)),
        ))?;
        Ok((record, data))
    }
}

/// A function that stays in Python, and its recent answers. It gives None for what it refuses.
struct Rule {
    function: Py<PyAny>,
    answers: Mutex<HashMap<Vec<u8>, Py<PyAny>>>,
}

impl FromPyObject<'_, '_> for Rule {
    type Error = PyErr;

    fn extract(function: Borrowed<PyAny>) -> PyResult<Self> {
        Ok(Self { function: function.to_owned().unbind(), answers: Mutex::default() })
    }
}

impl Rule {
    const LARGEST_REMEMBERED: usize = 4096;
    const MOST_REMEMBERED: usize = 256;

    /// It never waits for the lock: another thread may hold that while it waits for Python's.
    fn ask<'py, Q>(&self, py: Python<'py>, question: Q) -> Outcome<Object<'py>>
    where
        Q: AsRef<[u8]> + IntoPyObject<'py> + Copy,
    {
        let (key, mut answers) = (question.as_ref(), self.answers.try_lock().ok());
        if let Some(answer) = answers.as_ref().and_then(|known| known.get(key)) {
            return Ok(answer.bind(py).clone());
        }
        let answer = self.function.bind(py).call1((question,))?;
        require(!answer.is_none())?;
        if let Some(known) = answers.as_mut().filter(|_| key.len() <= Self::LARGEST_REMEMBERED) {
            if known.len() == Self::MOST_REMEMBERED {
                known.clear();
            }
            known.insert(key.to_vec(), answer.clone().unbind());
        }
        Ok(answer)
    }
}

fn row_and_value<'py>(cell: &Object<'py>) -> PyResult<(Bound<'py, PyBytes>, Bound<'py, PyBytes>)> {
    Ok((cell.get_item(0)?.cast_into()?, cell.get_item(5)?.cast_into()?))
}

/// An AnnotationMessage.
pub struct Message<'a> {
    pub annotations: Vec<&'a [u8]>,
    /// The fields that make its envelope: its source and its parameters.
    pub envelope: &'a [u8],
}

impl<'a> Message<'a> {
    pub fn read(body: &'a [u8], most: usize) -> Usual<Self> {
        let (mut fields, mut annotations, mut parameters) = (Reader(body), Vec::new(), Vec::new());
        fields.text(1)?;
        while let Some(annotation) = fields.bytes(2)? {
            annotations.push(annotation);
            require(annotations.len() <= most)?;
        }
        let envelope = fields.0;
        require(!annotations.is_empty() && envelope.len() <= most)?;
        fields.text(3)?;
        fields.entries(METADATA, &mut parameters)?;
        fields.end().map(|()| Self { annotations, envelope })
    }
}
