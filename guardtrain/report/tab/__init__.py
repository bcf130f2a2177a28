"""The Memory tab of TensorBoard, which `guardtrain report --html` also writes as one file.

Python makes plain data of a run, and the script in `static` draws it. Start with `view`, which makes that data with
`charts`. Those have `lines`, `marks` and `stacks`, whose `layers` keep within `bounds`. `loader`, `plugin` and
`catalogue` serve it in TensorBoard, and `page` puts the script together.
"""
