//! The steps of the benchmark on a GPU, with ids, rows and gradients in its memory.

use embersync::cuda::{Device, DeviceBags, DeviceBuffer, DevicePull, DeviceRows, Stream};
use embersync::{Job, Pooling, Result, Table};

pub(super) struct DeviceStepRunner<'a> {
    job: &'a Job,
    device: &'a Device,
    tables: &'a [Table],
    offsets: Option<DeviceBuffer<u64>>,
    /// The output and the gradients of each table.
    rows: Vec<[DeviceBuffer<f32>; 2]>,
}

impl<'a> DeviceStepRunner<'a> {
    pub(super) fn new(
        job: &'a Job,
        device: &'a Device,
        tables: &'a [Table],
        offsets: Option<&[usize]>,
        gradients: &[f32],
    ) -> Result<Self> {
        let offsets = offsets.map(|offsets| Vec::from_iter(offsets.iter().map(|&offset| offset as u64)));
        let offsets = offsets.map(|offsets| DeviceBuffer::new(device, &offsets)).transpose()?;
        let create_rows = |_| Ok([DeviceBuffer::new(device, gradients)?, DeviceBuffer::new(device, gradients)?]);
        Ok(Self { job, device, tables, offsets, rows: tables.iter().map(create_rows).collect::<Result<_>>()? })
    }

    /// Copies the ids of each table in one step to the device.
    pub(super) fn upload_ids(&self, ids: &[Vec<u64>]) -> Result<Vec<DeviceBuffer<u64>>> {
        ids.iter().map(|ids| DeviceBuffer::new(self.device, ids)).collect()
    }

    /// Queues a step, and waits for the previous one.
    pub(super) fn run_step(&self, ids: &[DeviceBuffer<u64>]) -> Result<()> {
        let offsets = self.offsets.as_ref().map(DeviceBuffer::as_slice);
        let bags = offsets.map(|offsets| DeviceBags { offsets, weights: None, pooling: Pooling::Sum });
        let (mut pulls, mut pushes) = (Vec::new(), Vec::new());
        for ((table, ids), rows) in self.tables.iter().zip(ids).zip(&self.rows) {
            let (ids, [output, gradients]) =
                (ids.as_slice(), rows.each_ref().map(|rows| DeviceRows::packed(rows.as_slice())));
            let pull = DevicePull { bags, ..DevicePull::new(ids, output) };
            pulls.push((table, pull));
            pushes.push((table, pull.with_gradients(gradients)));
        }
        self.job.pull_on_device(Stream::DEFAULT, &pulls)?;
        self.job.step_on_device(Stream::DEFAULT, &pushes)
    }
}
