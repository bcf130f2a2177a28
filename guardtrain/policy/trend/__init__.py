"""The mathematics of a series of levels: numbers go in, and numbers come out.

"Is it growing?" is answered by detector.py for a curve, and by still_growing.py for a gain that is already known:

=================================================  ==================================================
Has a curve begun to grow, beyond doubt?           `Detector.add`, `end_cycle` and `steady_rise`
Is it growing, with no time to be sure?            `Detector.trend`; after only three samples, `surge`
How fast has it grown lately?                      `Detector.rate`
Is a gain still what was measured or expected?     `still_growing`; with four grades, `trend`
Are two gains in a row growth, and not one jump?   `are_even`, as for validation batches and fits
=================================================  ==================================================

The other modules answer other questions. leaps.py tells what the next step may add, and which stairs and peaks come
round. forecast.py tells how many steps are left until a limit.
"""
