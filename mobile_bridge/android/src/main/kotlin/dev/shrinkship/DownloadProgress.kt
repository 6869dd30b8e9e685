package dev.shrinkship

/** A listener for the progress of the downloads in [Model.update]. It is called on that function's thread. */
public fun interface DownloadProgress {
    /**
     * Called each time that a part of a download has been written.
     *
     * @param doneBytes the bytes that are on disk, with those of a download that was resumed
     * @param totalBytes the size of all the files that are being fetched for one variant
     */
    public fun onProgress(doneBytes: Long, totalBytes: Long)
}
